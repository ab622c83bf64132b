# shellcheck shell=bash
# Gives any user, on any root file system, a name, a home, a folder for temporary files and the mounted
# caches. A variable that the user set stays, unless it names a folder that cannot be used.

warn() { echo "vllm-overlay: $*" >&2; }

is_noexec() {
  [[ ,$(findmnt --noheadings --output OPTIONS --target "$1" | tail -n 1), == *,noexec,* ]]
}

# Triton and torch load the code that they compile, which a noexec mount forbids.
is_usable() {
  [[ -d $1 && -w $1 && -x $1 ]] && ! is_noexec "$1"
}

is_usable_home() {
  is_usable "$1" && [[ ! -e $1/.cache || -w $1/.cache ]]
}

choose_home() {
  local given=${HOME:-/}
  if mountpoint -q /home/vllm && [[ $given == @(/|/root|/home/vllm) ]]; then
    is_usable_home /home/vllm && HOME=/home/vllm && return
    if [[ -w /home/vllm ]] && is_noexec /home/vllm; then
      warn "the volume at /home/vllm is mounted noexec, so compiled code is not kept there. Mount it with exec."
      mkdir -p /home/vllm/.cache/huggingface 2>/dev/null || true
    else
      warn "user $EUID cannot write to the volume at /home/vllm, so nothing new is kept there." \
        "Mount it writable, and run chown -R $EUID on it."
    fi
    [[ ! -d /home/vllm/.cache/huggingface ]] || stranded_models=/home/vllm/.cache/huggingface
  fi
  # A home that was asked for may not be there yet.
  mkdir -p "$given" 2>/dev/null || true
  for HOME in "$given" /home/vllm; do
    [[ $HOME != / ]] && is_usable_home "$HOME" && return
  done
  HOME=${TMPDIR:-/tmp}/home-$EUID
  is_usable "${HOME%/*}" && mkdir -p "$HOME" && return

  HOME=/dev/shm/home-$EUID
  mkdir -p "$HOME" 2>/dev/null || true
  warn "no folder can hold compiled code, so the caches go into /dev/shm and a server may not start." \
    "Add -v vllm-cache:/home/vllm."
}

# Points VARIABLE at a cache that is mounted where the official image has it, if that is outside the home.
adopt_cache() {
  local variable=$1 cache=$2 home
  [[ -z ${!variable-} ]] || return 0
  for home in /root /home/vllm; do
    mountpoint -q "$home/.cache/$cache" || mountpoint -q "$home/.cache" || continue
    if [[ ! -w $home/.cache/$cache ]] && ! mkdir "$home/.cache/$cache" 2>/dev/null; then
      warn "user $EUID cannot write to $home/.cache/$cache, so nothing new is kept there."
      # Models can still be read.
      [[ $cache == huggingface && -d $home/.cache/$cache ]] || continue
    fi
    [[ $home == "$HOME" ]] || export "$variable=$home${3-/.cache/$cache}"
    return
  done
}

# Models need neither a writable nor an executable folder, and some users mount only the one that holds them.
adopt_models() {
  local hub
  adopt_cache HF_HOME huggingface
  [[ -z ${HF_HOME-}${HF_HUB_CACHE-}${HUGGINGFACE_HUB_CACHE-} ]] || return 0
  for hub in {/root,/home/vllm}/.cache/huggingface/hub; do
    mountpoint -q "$hub" || continue
    [[ $hub == "$HOME"/.cache/* ]] || export HF_HUB_CACHE=$hub
    return
  done
  [[ -z $stranded_models ]] || mountpoint -q "$HOME/.cache" || mountpoint -q "$HOME/.cache/huggingface" ||
    export HF_HOME=$stranded_models
}

stranded_models=
choose_home
export HOME
if [[ -z ${XDG_CACHE_HOME-} ]]; then
  adopt_models
  adopt_cache VLLM_CACHE_ROOT vllm
fi
adopt_cache FLASHINFER_WORKSPACE_BASE flashinfer ""

if ! is_usable "${TMPDIR:-/tmp}" && [[ -z ${TMPDIR-} ]] && mkdir -p "$HOME/.tmp" 2>/dev/null; then
  export TMPDIR=$HOME/.tmp
fi

# Python's getpass.getuser() raises for a user ID that /etc/passwd does not list.
id -un &>/dev/null || export USER=${USER:-vllm}
