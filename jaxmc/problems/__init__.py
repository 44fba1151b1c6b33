"""How features, a loss and a regulariser make an objective, and how its optimum is certified."""
