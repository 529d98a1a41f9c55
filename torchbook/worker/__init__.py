"""A supervised process for the work that loads a user's model, and so may crash or hang."""
