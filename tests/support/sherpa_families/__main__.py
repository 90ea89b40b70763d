"""`python -m support.sherpa_families FAMILY PATHS...` prints a line of JSON for each set of paths, which is JSON too."""

import json
import sys

from support.sherpa_families import FAMILIES

name, *path_sets = sys.argv[1:]
for paths in path_sets:
    print(json.dumps(FAMILIES[name].run(**json.loads(paths))))
