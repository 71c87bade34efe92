"""The worker side of tasks that run a model on samples, such as pictures, texts or audio."""
