"""``python -m ts_integrations.cli``, for where the ``trainstream`` script is not on the path."""

import sys

from ts_integrations.cli import main

sys.exit(main())
