"""`run_code`: the model writes a script in which each tool is a function."""
