"""Takes a graph from Dynamo through the passes and the lowering to Inductor."""
