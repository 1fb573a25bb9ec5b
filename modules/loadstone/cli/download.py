"""Download a model from Hugging Face. Run it again to resume. For a gated model, set HF_TOKEN."""

import argparse

from loadstone.cli.common import common_settings, follow

USAGE = "download REPOSITORY [--file NAME] [options]"


def add_flags(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument("repository", help="such as Qwen/Qwen2.5-0.5B-Instruct")
    parser.add_argument("--file", metavar="NAME", help="which GGUF, by its name or its quantization, such as Q4_K_M")
    return [parser]


def run(flags: argparse.Namespace) -> None:
    from loadstone.jobs import Jobs
    from loadstone.models.catalog.scan import Catalog
    from loadstone.models.downloads import Downloads

    downloads = Downloads(Catalog(common_settings(flags).model_dirs), Jobs())
    job = downloads.start(flags.repository, flags.file)
    follow(job)
    if job.state != "done":
        raise SystemExit(1)  # the job has logged why
    print(f"Downloaded. Chat with it: --model {job.result}")
