"""The ``trainstream`` command."""

import sys
from collections.abc import Sequence

import click

from ts_integrations.cli.doctor import doctor
from ts_integrations.cli.plan import plan
from ts_integrations.cli.profile import profile
from ts_integrations.errors import TrainStreamError

BAD_INPUT = 2


@click.group(commands=[plan, profile, doctor], context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ts-integrations", prog_name="trainstream")
def trainstream() -> None:
    """Find out whether a model will fit, how fast this machine is, and whether the install works."""


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return int(trainstream.main(arguments, "trainstream", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.ClickException as error:
        _complain(error.format_message())
    except TrainStreamError as error:
        _complain(str(error))
    except click.Abort:
        return 130
    return BAD_INPUT


def _complain(message: str) -> None:
    sys.stderr.write(f"trainstream: {' '.join(message.split())}\n")
