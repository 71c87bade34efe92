"""Run a command on other hosts over SSH. docs/ssh.md describes the steps."""
