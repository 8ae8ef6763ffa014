"""tables.py FOLDER: prints each CSV file, as pandas reads it, in JSON."""

import json
import sys
from pathlib import Path

import pandas

tables = {path.stem: pandas.read_csv(path) for path in Path(sys.argv[1]).glob("*.csv")}
print(json.dumps({name: json.loads(table.to_json(orient="records")) for name, table in tables.items()}))
