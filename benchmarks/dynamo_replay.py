"""One offline replay by Dynamo, run in Dynamo's own environment: dynamo_replay.py TRACE KEYWORDS_AS_JSON."""

import json
import os
import sys
import time

# Or its KV-aware router spends time on a log line for each request.
os.environ["DYN_LOG"] = "error"

from dynamo.replay import run_trace_replay

start_s, wall_start_s = time.process_time(), time.perf_counter()
summary = run_trace_replay(sys.argv[1], **json.loads(sys.argv[2])).summary
cpu_s, wall_s = time.process_time() - start_s, time.perf_counter() - wall_start_s
# The call also reads the file. Dynamo reports the wall time of the replay alone, so take that share.
replay_share = min(1.0, summary["wall_time_ms"] / 1e3 / wall_s)
print(json.dumps({"replay_cpu_s": cpu_s * replay_share, "completed": summary["completed_requests"]}))
