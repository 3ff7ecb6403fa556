"""Each family's single files: the authors' and ComfyUI's names, and what the shapes tell."""
