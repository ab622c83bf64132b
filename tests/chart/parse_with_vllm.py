"""Reads a JSON list of `vllm` command lines, and prints what vLLM's own parser makes of each."""

import json
import sys

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
serve = ServeSubcommand()
serve_parser = serve.subparser_init(parser.add_subparsers(dest="subparser"))

parsed = [parser.parse_args(command[1:]) for command in json.load(sys.stdin)]
for arguments in parsed:
    serve.validate(arguments)
flags = [flag for action in serve_parser._actions for flag in action.option_strings]
print(json.dumps({"parsed": [vars(arguments) for arguments in parsed], "flags": flags}, default=repr))
