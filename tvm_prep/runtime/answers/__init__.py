"""When an answer counts as the original's. Needs only numpy, so it runs beside a bundle."""
