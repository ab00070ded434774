"""The `tvm-prep` command."""


def main() -> None:
    # Not at the top: the processes that `timing` measures must not pay for typer.
    from tvm_prep.cli.commands import app

    app(prog_name="tvm-prep")
