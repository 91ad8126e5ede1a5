"""What the suites share: isolated processes, measuring, options and reports."""
