"""What users give: graphs, factor graphs, graphical models, words and clips. Each checks its own fields."""
