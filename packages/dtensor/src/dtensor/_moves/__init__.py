"""All that ranks send each other for an operator, and who hears of it."""
