"""What the tasks for pictures, texts and audio share: loading, data, criteria and timing."""
