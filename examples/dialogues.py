"""Makes chats and preference pairs from the dialogue of a novel, for docs/assistant.md.

    python examples/dialogues.py configs/sample/austen.txt

Each speech answers the one before it. In a pair, the shorter of two answers is the chosen one.
"""

import json
import re
import sys
from itertools import pairwise
from pathlib import Path

paragraphs = [" ".join(part.split()) for part in Path(sys.argv[1]).read_text(encoding="utf-8").split("\n\n")]
speeches = [" ".join(re.findall(r'"([^"]+)"', part)) for part in paragraphs]
exchanges = [(asked, reply) for asked, reply in pairwise(speeches) if 0 < len(asked) < 170 and 0 < len(reply) < 170]

with open("dialogues.jsonl", "w") as chats, open("brevity.jsonl", "w") as pairs:
    for (asked, reply), (_, other) in pairwise(exchanges):
        print(json.dumps({"prompt": asked, "response": reply}), file=chats)
        if abs(len(reply) - len(other)) > 20:
            chosen, rejected = sorted([reply, other], key=len)
            print(json.dumps({"prompt": asked, "chosen": chosen, "rejected": rejected}), file=pairs)
