"""`python -m graphkiln.tools.folds RECIPE DATA [KEY=VALUE ...]` prints both measures as JSON, and keeps no weights."""

import dataclasses
import json
import sys
from pathlib import Path

from graphkiln.runtime.errors import GraphkilnError
from graphkiln.tools.folds.training import Folds
from graphkiln.tools.options import parse_settings
from graphkiln.train.recipe import load_recipe

if len(sys.argv) < 3:
    print(__doc__, file=sys.stderr)
    sys.exit(GraphkilnError.exit_status)
try:
    recipe = load_recipe(sys.argv[1], parse_settings(sys.argv[3:]))
    folds = Folds(recipe, Path(sys.argv[2]))
    print(json.dumps(dataclasses.asdict(folds.cross_validate(recipe.train))))
except GraphkilnError as error:
    print(error, file=sys.stderr)
    sys.exit(error.exit_status)
