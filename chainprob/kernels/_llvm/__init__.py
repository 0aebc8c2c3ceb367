"""The compiled CPU backend. It imports LLVM, so it is loaded on first need."""
