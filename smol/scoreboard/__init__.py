"""The tests of speed and quality, their records, and the tables and charts that show them."""
