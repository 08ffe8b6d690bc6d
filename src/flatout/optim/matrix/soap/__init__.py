"""SOAP and its variants, which run an elementwise optimizer in Shampoo's eigenbases."""
