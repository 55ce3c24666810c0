"""What is computed: tensors, problems, graphs and formulations. Imports no GPU library."""
