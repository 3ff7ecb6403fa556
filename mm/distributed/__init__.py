"""The processes of a job, their places in a layout, and messages between them."""
