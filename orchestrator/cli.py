"""The command line. Each command imports what it needs, so that --help answers at once."""

import gc
import json
import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import orchestrator
from orchestrator import SCHEMA
from orchestrator.signals import orderly_exit
from orchestrator.stderr import lasting_stderr
from orchestrator.terminal import Terminal, quiet_libraries
from pipelines.errors import JobError

app = typer.Typer(
    help="Pretrain and adapt text models on Ray from one YAML file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="The job's YAML file.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to the job; each value is YAML."),
]
Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder, such as runs/NAME.")]
TaskFile = Annotated[
    Path | None, typer.Option(help="The file of your own task, if the run was made elsewhere.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@app.command()
def run(job: JobFile, overrides: Overrides = None) -> None:
    """Prepare, train, evaluate and export; or resume."""
    summary = orchestrator.run(job, overrides or ())
    if not sys.stdout.isatty():
        print(json.dumps(summary, indent=2))
    elif "runs" not in summary:  # A study has ended with its table.
        print(json.dumps(summary))  # Indented, it would push the last messages off the screen.


@app.command()
def submit(
    job: JobFile,
    address: Annotated[str, typer.Option(help="Ray's job server, such as http://HEAD:8265.")],
    overrides: Overrides = None,
    wait: Annotated[bool, typer.Option(help="Stream the log; or else print the job's id.")] = True,
    install: Annotated[
        bool, typer.Option("--install", help="Have pip install torch and the rest on the nodes.")
    ] = False,
) -> None:
    """Send a job, its small inputs and Samestep itself to a Ray cluster."""
    quiet_libraries()
    from orchestrator.submit import submit

    raise typer.Exit(submit(job, overrides or (), address, wait=wait, install=install))


@app.command()
def check(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate the spec and a sample of the data, without Ray."""
    spec = _load(job, overrides)
    from orchestrator.job import check_job
    from orchestrator.printing import print_statistics
    from orchestrator.study.rehearsal import check_study

    print_statistics(spec, _either(spec, check_job, check_study), as_json)
    Terminal().say(f"{job} is valid. The figures are of a sample of up to 2 MiB of each data set.")


@app.command()
def prepare(job: JobFile, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Build the token cache and print the data's statistics."""
    spec = _load(job, overrides)
    from orchestrator.job import prepare_job
    from orchestrator.printing import print_statistics
    from orchestrator.study.runner import prepare_study

    print_statistics(spec, _either(spec, prepare_job, prepare_study), as_json)


@app.command()
def inspect(
    job: JobFile,
    overrides: Overrides = None,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**12, help="From 1. The default is the run's first.")
    ] = None,
    stage: Annotated[
        str | None, typer.Option(help="Of a study: a stage, or a run such as sst2/seed=2.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the exact global batch of a step."""
    spec = _load(job, overrides)
    from orchestrator.inspection import inspect_step

    inspect_step(spec, stage, step, as_json)


@app.command()
def init(
    task: Annotated[
        str, typer.Argument(help="masked_lm, classification, prompt, translation or causal_lm.")
    ],
    data: Annotated[
        list[str], typer.Argument(help="The training data; for translation, it may be two files.")
    ],
    to: Annotated[
        Path | None, typer.Option(help="The file to write. By default it is named after DATA.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            help="Of a fresh model: tiny, small, base or large. By default it suits DATA."
        ),
    ] = None,
) -> None:
    """Write a commented job for a task and its data."""
    from orchestrator.starter import write_starter

    print(path := write_starter(task, data, to, size))
    Terminal().say(f"Read it, and then: samestep run {shlex.quote(str(path))}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    print(SCHEMA.read_text("utf-8"), end="")


@app.command()
def evaluate(
    run: Run,
    data: Annotated[str | None, typer.Argument(help="A source. The default is data.valid.")] = None,
    task_file: TaskFile = None,
) -> None:
    """Print a run's metrics as JSON."""
    quiet_libraries()
    from orchestrator.inference import evaluate_run

    print(json.dumps(evaluate_run(run, data, task_file), indent=2))


@app.command()
def predict(
    run: Run,
    data: Annotated[
        str, typer.Argument(metavar="INPUT", help="A source, or - for standard input.")
    ],
    task_file: TaskFile = None,
) -> None:
    """Print one JSON line for each record."""
    quiet_libraries()
    from orchestrator.inference import predict

    for result in predict(run, data, task_file):
        print(json.dumps(result, ensure_ascii=False))


@app.command()
def ui(
    output: Annotated[Path, typer.Argument(help="The jobs' output folder.")] = Path("runs"),
    port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
) -> None:
    """Open MLflow on the local runs."""
    from orchestrator.tracking import serve

    serve(output.expanduser().absolute(), port)


def main() -> None:
    os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # A late call must fail, and start no Ray itself.
    gc.set_threshold(50_000)  # By default, collecting takes a fifth of the time of the imports.
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
    with orderly_exit(), lasting_stderr():
        try:
            app(prog_name="samestep")
        except JobError as error:
            Terminal().say(str(error))
            sys.exit(error.exit_code)
        except OSError as error:  # such as a full disk, or a folder that may not be written
            Terminal().say(str(error))
            sys.exit(1)


def _load(job: str, overrides: list[str] | None) -> Any:
    quiet_libraries()
    from orchestrator.study.spec import load

    return load(job, overrides or ())


def _either(spec: Any, of_job: Callable[[Any], Any], of_study: Callable[[Any], Any]) -> Any:
    from orchestrator.spec import Job

    return (of_job if isinstance(spec, Job) else of_study)(spec)
