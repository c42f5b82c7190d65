"""`python ask_harness_tasks.py MODEL URL FOLDER` runs lm-evaluation-harness through transformers and through a server.

It writes three small tasks into the folder, one for each kind of request, and then a JSON file for each of the two.
"""

import json
import os
import sys
from pathlib import Path

name, url, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
# The data sets are local files, and their library is to ask no hub about them.
os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "datasets"))

import lm_eval  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

SEQUENCES = [
    "one two three four five six seven eight nine ten",
    "Monday Tuesday Wednesday Thursday Friday Saturday Sunday",
    "January February March April May June July August September October November December",
    "α β γ δ ε ζ η θ ι κ",
]
TASKS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "{{choices}}", "doc_to_target": 0},
    "text": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{context}} {{answer}}"},
    "generation": {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": [",", "\n"], "max_gen_toks": 5, "do_sample": False},
    },
}

items = []
for words in map(str.split, SEQUENCES):
    for count in range(2, len(words)):
        # The last context of each takes several chunks to read.
        before = "Lists, as everyone knows, go on and on. " * 8 if count == len(words) - 1 else ""
        context = before + ", ".join(words[:count]) + ","
        items.append({"context": context, "answer": words[count], "choices": [words[count], words[0]]})
(folder / "items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
for task, settings in TASKS.items():
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "items.jsonl")}}}
    described = {"task": task, "test_split": "test", "doc_to_text": "{{context}}"} | data | settings
    (folder / f"{task}.yaml").write_text(json.dumps(described))

MODELS = {
    "hf": {"pretrained": name, "dtype": "float32", "device": "cpu"},
    "local-completions": {"model": name, "base_url": url, "tokenizer_backend": "huggingface", "num_concurrent": 2},
}
manager = TaskManager(include_path=str(folder), include_defaults=False)
for model, arguments in MODELS.items():
    found = lm_eval.simple_evaluate(
        model, arguments, list(TASKS), batch_size=4, task_manager=manager, bootstrap_iters=0
    )
    answers = {task: [x for sample in found["samples"][task] for x in sample["filtered_resps"]] for task in TASKS}
    summary = {
        "scores": {
            f"{task} {metric}": value
            for task, scores in found["results"].items()
            for metric, value in scores.items()
            if isinstance(value, float)
        },
        "log_probs": [log_prob for log_prob, _ in answers["choice"]] + answers["text"],
        "are_greedy": [is_greedy for _, is_greedy in answers["choice"]],
        "texts": answers["generation"],
    }
    (folder / f"{model}.json").write_text(json.dumps(summary))
