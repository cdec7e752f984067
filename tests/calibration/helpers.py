"""What the tests of calibration share."""

import csv

H100 = {"model": "llama-3.1-8b", "gpu": "h100", "engine": "vllm-0.11"}
BY_HAND = {"concurrency": 1, "prompt_tokens": 100, "output_tokens": 11, "ttft_mean_ms": 8, "tpot_mean_ms": 20}


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def error(result, name):
    return result.scores[name].median_absolute_percent
