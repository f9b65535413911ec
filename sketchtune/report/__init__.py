"""What the user sees: progress, tables and the HTML report. No part below this one prints."""
