"""The offline GPU kit of docs/contributing.md. All but `pack` travels to the GPU host, and starts with Python alone."""
