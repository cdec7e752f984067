from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# Public traces and measurements, beside the checkout. A test that needs them skips where they are absent.
DATA = ROOT.parent / "shared" / "data"
