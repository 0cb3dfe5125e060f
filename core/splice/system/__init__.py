"""What Splice asks of the machine: files, locks and forks, cores and memory, the log, and the wording of messages."""
