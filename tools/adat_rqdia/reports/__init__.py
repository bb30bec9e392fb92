"""The parts of tools/report.py, in the order of use: benchmarks, runs, rows, comparisons, stats, figures, page."""
