"""Other libraries' interfaces, on latentc's ops."""
