"""Markdown tables, a row at a time, since a row may take a minute."""


def print_row(cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(headings):
    print_row(headings)
    print_row(["---"] + ["---:"] * (len(headings) - 1))
