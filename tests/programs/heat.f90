! Spends 0.6 s of CPU time in one module procedure, and 0.3 s in another.
module heat_model
  use, intrinsic :: iso_c_binding, only: c_char, c_double, c_int, c_null_char
  implicit none
  interface
    subroutine gate(name, rank) bind(c)
      import :: c_char, c_int
      character(kind=c_char) :: name(*)
      integer(c_int), value :: rank
    end subroutine
    real(c_double) function cpu_now() bind(c)
      import :: c_double
    end function
  end interface
  real(c_double) :: temperature = 1
contains
  subroutine diffuse()
    real(c_double) :: finish
    integer :: i
    finish = cpu_now() + 0.6d0
    do while (cpu_now() < finish)
      do i = 1, 100000; temperature = temperature * 0.5d0 + 1; end do ! @diffuse
    end do
  end subroutine

  subroutine radiate()
    real(c_double) :: finish
    integer :: i
    finish = cpu_now() + 0.3d0
    do while (cpu_now() < finish)
      do i = 1, 100000; temperature = temperature * 0.25d0 + 2; end do
    end do
  end subroutine
end module

program heat
  use heat_model
  implicit none
  call gate('start' // c_null_char, 0)
  call diffuse()
  call radiate()
  print *, temperature
end program
