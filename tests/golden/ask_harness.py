"""`python ask_harness.py MODEL PAIRS.json ANSWER.json` writes lm-evaluation-harness's `loglikelihood` of each pair."""

import json
import sys
from pathlib import Path

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

name, pairs_file, answer_file = sys.argv[1:]
pairs = json.loads(Path(pairs_file).read_text())
requests = [Instance("loglikelihood", {}, tuple(pair), index) for index, pair in enumerate(pairs)]
model = HFLM(name, device="cpu", dtype="float32")
Path(answer_file).write_text(json.dumps(model.loglikelihood(requests, disable_tqdm=True)))
