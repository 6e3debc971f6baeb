"""What the algorithms have in common: copies, epilogues, partial sums and parts."""
