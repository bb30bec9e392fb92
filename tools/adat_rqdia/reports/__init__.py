"""The parts of the report, in the order of use: benchmarks, runs, rows, stats, figures, text, page."""
