"""`python -m support.sherpa_families FAMILY PATHS...` takes sets of paths as JSON, and prints a result for each."""

import json
import sys

from support.sherpa_families import FAMILIES

name, *path_sets = sys.argv[1:]
for paths in path_sets:
    print(json.dumps(FAMILIES[name].run(**json.loads(paths))))
