"""Our reading of a command line, beside that of vLLM's own parser."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import asdict

from vllm_overlay.preflight.arguments import ServeArguments, parse_arguments, resolve_flag

COMMANDS = [
    "m",
    "m -tp 8 -ep --gpu-memory-utilization 0.93 --disable-custom-all-reduce --served-model-name a b",
    "m --tensor_parallel_size=4 --pipeline-parallel 2 -dp 3 -dpl 1 -tp=2",
    "-tp 2 --enforce-eager m",
    "--model m --max-num-seqs 4 -n 2 --distributed-executor-backend mp --dtype=half",
    "m --enable-expert-parallel --no-enable-expert-parallel --enable-dbo --disable-extensible-kv-cache",
    "m --disable-custom-all-reduce --enable-custom-all-reduce -dpn 1 -dpb ray --fail-on-environ-validation",
    "m -tp 4 -dcp 2 --mm-encoder-tp-mode data --language-model-only --log-level DEBUG",
    "--config {config} -pp 3",
    "other -tp 2 --config {config}",
]
CONFIG = "model: m\ntensor-parallel-size: 4\npipeline_parallel_size: 2\nenable-dbo: true\nmiddleware: [a]\n"
ASK_VLLM = """
import json, sys
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
serve = ServeSubcommand().subparser_init(parser.add_subparsers())
parsed = [vars(parser.parse_args(["serve", *words])) for words in json.load(sys.stdin)]
flags = {flag: action.dest for flag, action in serve._option_string_actions.items()}
print(json.dumps([parsed, flags], default=str))
"""


def test_we_read_what_vllm_reads(tmp_path):
    (tmp_path / "flags.yaml").write_text(CONFIG)
    commands = [shlex.split(command.format(config=tmp_path / "flags.yaml")) for command in COMMANDS]
    answer = subprocess.run(
        [sys.executable, "-c", ASK_VLLM],
        input=json.dumps(commands),
        env=os.environ | {"VLLM_TARGET_DEVICE": "cpu"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    parsed, flags = json.loads(answer.stdout.splitlines()[-1])
    defaults = asdict(ServeArguments())
    for words, theirs in zip(commands, parsed, strict=True):
        theirs["model"] = theirs["model_tag"] or theirs["model"]
        changed = {
            name: theirs[name]
            for name in defaults
            if theirs.get(name) != parsed[0].get(name) or name == "model"
        }
        assert asdict(parse_arguments(words)) | {"config": None} == defaults | changed, words
    # Every flag of vLLM's reaches its own field, or none.
    assert {flag: resolve_flag(flag)[0] for flag in flags} == {
        flag: name if name in defaults else None for flag, name in flags.items()
    }
