"""Fits step costs to measurements of real servers, and scores predictions against them.

formats, live    a benchmark's file, or a running server, as `measurements`
scenarios        the scenario that a measurement describes
case             the two side by side, compared on figures such as mean TTFT
validate         predicts each case, and gives `results`; with --by, judges each of its windows for `drift`
prove            puts a trace on a running server, and judges it against the limits
calibrate        checks the measurements, runs the `fit`, and gives a profile
"""
