"""Templates, colors and figures for the pages and images that both sites write."""
