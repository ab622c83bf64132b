"""Renders the chart with the real helm, and reads the result as a kubelet would."""

import json
import re
import subprocess
from pathlib import Path

import yaml

CHART = Path(__file__).resolve().parents[2] / "charts/vllm-overlay"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))

AWKWARD_TEXTS = [
    'it\'s "quoted"',
    "$(HOME) $$(HOME) $$ ${HOME} `id` $",
    "{{ .Release.Name }} {{ fail 1 }} <no value>",
    "two\nlines\n---\nkind: Secret\n",
    '{"a": "b c", "d": ["\\n", "\\""]}',
    " *a: [b, #c\t\r\\ ",
    "模型 🙂",
    "null",
    "007",
]


def helm_template(*arguments, values=None):
    return subprocess.run(
        ["helm", "template", "test", CHART, "--values=-", *arguments],
        input=json.dumps(values or {}, ensure_ascii=False),
        capture_output=True,
        text=True,
    )


def render(*arguments, **values):
    """The chart's objects, by kind."""
    done = helm_template(*arguments, values=values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


def pod_spec(*arguments, **values):
    return render(*arguments, **values)["Deployment"]["spec"]["template"]["spec"]


def as_started(spec):
    """The arguments and plain variables that the process gets, once the kubelet has expanded them."""
    (container,) = spec["containers"]
    variables = {}

    def expand(text):
        return re.sub(
            r"\$\$|\$\(([^)]*)\)",
            lambda match: "$" if match[0] == "$$" else variables.get(match[1], match[0]),
            text,
        )

    for variable in container["env"]:
        if "valueFrom" not in variable:
            variables[variable["name"]] = expand(variable.get("value", ""))
    return [expand(argument) for argument in container["args"]], variables


def termination_message(log):
    """What a kubelet keeps of a failed container's log under FallbackToLogsOnError."""
    return "".join(log.splitlines(keepends=True)[-80:]).encode()[-2048:].decode(errors="ignore")
