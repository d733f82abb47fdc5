"""The `kdcache` command: parse, call a workflow, print. Nothing here imports torch."""

import os
import sys

import click

from kdcache.cli.commands import kdcache_command
from kdcache.errors import KdcacheError, reason
from kdcache.report.terminal import printable


def main() -> None:
    try:
        kdcache_command(prog_name="kdcache", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        click.echo("Interrupted. Run the same command again to resume.", err=True)
        sys.exit(130)
    except Exception as error:
        if os.environ.get("KDCACHE_DEBUG"):
            raise
        is_expected = isinstance(error, KdcacheError | OSError)
        message = (
            str(error) if is_expected else f"{reason(error)}. Set KDCACHE_DEBUG=1 to see where."
        )
        click.echo(f"Error: {printable(message)}", err=True)
        sys.exit(1)
