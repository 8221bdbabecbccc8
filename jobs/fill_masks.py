"""Shows how the quickstart's model fills a few masks, by way of `samestep predict`."""

import json
import subprocess
import sys

SENTENCES = [
    "If the key is not found, a KeyError exception is [MASK].",
    "This method should [MASK] a new object.",
    "Return the number [MASK] items in the list.",
    "The expression [MASK] evaluated only once.",
]

if __name__ == "__main__":
    command = [sys.executable, "-m", "orchestrator", "predict", sys.argv[1], "-"]
    printed = subprocess.check_output(command, input="\n".join(SENTENCES), encoding="utf-8")
    for sentence, line in zip(SENTENCES, printed.splitlines(), strict=True):
        best = json.loads(line)["fills"][0][:3]
        print(f"\n{sentence}\n    " + ", ".join(f"{f['token']} {f['score']:.0%}" for f in best))
    print()
