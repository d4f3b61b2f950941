"""`ffscan demo`, and the throwaway servers and sample data that it shares with the tests."""
