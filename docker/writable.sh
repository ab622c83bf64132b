# shellcheck shell=bash
# Gives any user, on any root file system, a name, a home, a folder for temporary files and the mounted
# caches. A variable that the user set stays, unless it names a folder that cannot be used.

warn() { echo "vllm-overlay: $*" >&2; }

# Triton and torch load the code that they compile, which a noexec mount forbids.
is_usable() {
  [[ -d $1 && -w $1 && -x $1 && ,$(findmnt --noheadings --output OPTIONS --target "$1" | tail -n 1), != *,noexec,* ]]
}

is_usable_home() {
  is_usable "$1" && [[ ! -e $1/.cache || -w $1/.cache ]]
}

choose_home() {
  local given=${HOME:-/}
  if mountpoint -q /home/vllm && [[ $given == @(/|/root|/home/vllm) ]]; then
    is_usable_home /home/vllm && HOME=/home/vllm && return
    warn "user $EUID cannot write to the volume at /home/vllm, so nothing is kept there. Run chown -R $EUID on it."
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

choose_home
export HOME
if [[ -z ${XDG_CACHE_HOME-} ]]; then
  adopt_cache HF_HOME huggingface
  adopt_cache VLLM_CACHE_ROOT vllm
fi
adopt_cache FLASHINFER_WORKSPACE_BASE flashinfer ""

if ! is_usable "${TMPDIR:-/tmp}" && [[ -z ${TMPDIR-} ]] && mkdir -p "$HOME/.tmp" 2>/dev/null; then
  export TMPDIR=$HOME/.tmp
fi

# Python's getpass.getuser() raises for a user ID that /etc/passwd does not list.
id -un &>/dev/null || export USER=${USER:-vllm}
