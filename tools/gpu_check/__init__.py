"""`make gpu-check` and `graphkiln doctor --check-gpu`: a short test of every backend on this GPU.

`python -m graphkiln.tools.gpu_check --help` lists the options, networks and statuses. plan.py chooses the checks,
run.py carries them out, and report.py explains the figures. A stage is one export, build or measurement.

A rehearsal is a run on the stand-in driver, which simulates a GPU. It has the same stages, with small networks and few
calls. None of its times is a GPU's, and its status is never "passed".
"""
