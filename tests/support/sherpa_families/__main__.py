"""`python -m support.sherpa_families FAMILY role=path ...` prints the family's result as JSON."""

import json
import sys

from support.sherpa_families import FAMILIES

name, *roles = sys.argv[1:]
paths = dict(role.split("=", 1) for role in roles)
print(json.dumps(FAMILIES[name].run(**paths)))
