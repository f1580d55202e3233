"""Self-contained HTML reports, with their plots and notes, and the CSV and JUnit exports."""
