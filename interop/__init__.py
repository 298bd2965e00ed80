"""The simulator's commands, the interop harness and the benchmarks."""
