"""`flatout run` puts this folder on PYTHONPATH, so that Python runs this file as it starts.

Any other Python that the program starts finds it too, so it must suit every version.
"""

import json
import os
import sys


def _main() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [path for path in sys.path if path != folder]
    if json.loads(os.environ.get("FLATOUT_RUN", "{}")).get("prefix") == sys.prefix:
        from flatout.acceleration.startup import install

        install()

    # This file hides any other of its name.
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


_main()
