"""What moeway needs of JAX beyond its plain API: types, custom calls, effects and private parts."""
